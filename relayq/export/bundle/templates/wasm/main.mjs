// Runs @name on files of raw bytes. Start a program of your own from this one.
// Only the reading and writing of files is particular to Node.
import { readFileSync, writeFileSync } from "node:fs";
import { parseArgs } from "node:util";

const model = @description;

function fail(problem, status = 1) {
  console.error(`@name: ${problem}`);
  process.exit(status);
}

function require(status) {
  if (status) fail(`${model.statuses[status]} (status ${status})`);
}

function read(path, size) {
  let data;
  try {
    data = readFileSync(path);
  } catch (problem) {
    fail(problem.message);
  }
  if (size !== undefined && data.length !== size) fail(`${path}: expected ${size} bytes`);
  return data;
}

// All that the object asks of a C library is maths, for float32 under names that end in "f".
const maths = {
  fmod: (a, b) => a % b,
  pow: (a, b) => (a === 1 || (a === -1 && Math.abs(b) === Infinity) ? 1 : a ** b),
  erf: (x) => (Math.abs(x) < 2 ? erfSeries(x) : Math.sign(x) * (1 - erfcFraction(Math.abs(x)))),
  erfc: (x) => (x < 2 ? 1 - maths.erf(x) : erfcFraction(x)),
};

function erfSeries(x) {
  let total = 0;
  for (let n = 60; n > 0; n--) total = ((1 + total) * 2 * x * x) / (2 * n + 1);
  return (2 * x * (1 + total) * Math.exp(-x * x)) / Math.sqrt(Math.PI);
}

function erfcFraction(x) {
  let rest = x;
  for (let n = 120; n > 0; n--) rest = x + n / 2 / rest;
  return Math.exp(-x * x) / rest / Math.sqrt(Math.PI);
}

const lookUp = (name) => maths[name] ?? Math[name];
const env = new Proxy({}, { get: (_, name) => lookUp(name) ?? lookUp(name.slice(0, -1)) });
const beside = (file) => new URL(file, import.meta.url);
const { exports } = (await WebAssembly.instantiate(read(beside("@name.wasm")), { env })).instance;
const view = (Type, address, count) => new Type(exports.memory.buffer, address, count);

// Whole pages, which are aligned well enough for anything.
const PAGE = 65536;
const allocate = (size) => exports.memory.grow(Math.ceil(size / PAGE)) * PAGE;

function place(Type, values) {
  const address = allocate(values.length * Type.BYTES_PER_ELEMENT);
  view(Type, address, values.length).set(values);
  return address;
}

const options = { size: { type: "string", short: "s", multiple: true, default: [] } };
const { values, positionals: files } = parseArgs({ options, allowPositionals: true, strict: false });
const given = values.size.map((text) => /^(\w+)=(\d+)$/.exec(text)?.slice(1) ?? []);
const bounds = new Map(model.sizes);
const isUnknown = Object.keys(values).length > 1 || given.some(([name]) => !bounds.has(name));
if (isUnknown || files.length !== model.tensors.length)
  fail(`usage: node main.mjs${" [-s SIZE=N]...".repeat(bounds.size > 0)} IN.raw... OUT.raw...`, 2);

const weights = @weights_size ? read(beside("@name.weights.bin"), @weights_size) : [];
const memory = place(Uint32Array, [
  place(Uint8Array, weights), weights.length, allocate(@workspace_size), @workspace_size, 0,
]);
require(exports.@{prefix}_check(memory));

const sizes = place(BigInt64Array, [...new Map([...bounds, ...given]).values()].map(BigInt));
const words = model.tensors.map(({ shape }) => (shape.length ? shape : [1]));
const shapes = place(BigInt64Array, words.flat().map(BigInt));
if (bounds.size) require(exports.@{prefix}_shapes_for(sizes, shapes));

function shapeOf(index) {
  const first = shapes + 8 * words.slice(0, index).flat().length;
  return Array.from(view(BigInt64Array, first, model.tensors[index].shape.length), Number);
}

const sizeOf = (index) => shapeOf(index).reduce((a, b) => a * b, model.tensors[index].itemsize);
const tensors = files.map((file, index) =>
  index < @input_count ? place(Uint8Array, read(file, sizeOf(index))) : allocate(sizeOf(index)),
);
require(exports.@{prefix}_run(memory@script_arguments));
for (let index = @input_count; index < files.length; index++) {
  writeFileSync(files[index], view(Uint8Array, tensors[index], sizeOf(index)));
@if gives_shapes
  console.log(`${model.tensors[index].name}: [${shapeOf(index).join(", ")}]`);
@end gives_shapes
}
