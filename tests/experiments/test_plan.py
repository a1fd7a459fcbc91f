from ciou_plugin.experiments.compare.plan import weights_named_in


def test_new_initial_weights_under_an_old_name_are_noticed(tmp_path):
    start = tmp_path / "start.pth"
    text = f"load_from = {str(start)!r}\nmodel.backbone.init_cfg.checkpoint = 'torchvision://resnet50.pth'\n"
    start.write_bytes(b"old")
    before = weights_named_in(text)
    start.write_bytes(b"new")
    assert len(before) == 1 and weights_named_in(text) != before
