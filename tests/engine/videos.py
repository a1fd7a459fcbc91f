def write_video(path, frames):
    """Losslessly but for colour, at 12 frames a second, with any index first, and with a tag in Latin-1."""
    import av

    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream("h264", 12, {"qp": "0"})
        stream.height, stream.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
