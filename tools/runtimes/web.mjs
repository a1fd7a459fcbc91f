// Runs an ONNX file in one bundle of onnxruntime-web: node web.mjs PACKAGES BUNDLE MODEL
// Each line of standard input describes an input tensor in a file, and is answered by a line with the outputs.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [packages, bundle, model] = process.argv.slice(2);
const dist = `${packages}/node_modules/onnxruntime-web/dist`;
const ort = await import(pathToFileURL(`${dist}/ort.${bundle}.min.mjs`));
ort.env.wasm.numThreads = 1;
ort.env.wasm.wasmPaths = pathToFileURL(`${dist}/`).href;

// Node has no GPU, so the WebGPU bundle runs the kernels that it keeps for the CPU, which lack float64.
const session = await ort.InferenceSession.create(readFileSync(model), { executionProviders: ["wasm"] });
for await (const line of createInterface({ input: process.stdin })) {
  const { file, dtype, shape } = JSON.parse(line);
  const bytes = new Uint8Array(readFileSync(file));
  const input = new ort.Tensor(dtype, dtype === "uint8" ? bytes : new Float32Array(bytes.buffer), shape);
  const outputs = await session.run({ [session.inputNames[0]]: input });
  const tensors = session.outputNames.map((name) => outputs[name]);
  console.log(JSON.stringify(tensors.map(({ type, dims, data }) => [type, dims, Array.from(data, Number)])));
}
