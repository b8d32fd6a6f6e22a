// Runs the WebAssembly trace processor of Perfetto's UI under Node, and prints the last statement's rows as CSV.
// Started by trace-query, which passes the folder that holds engine_bundle.js and trace_processor.wasm first.
'use strict';
const fs = require('fs');
const path = require('path');
const vm = require('vm');

// Numbers from Perfetto's trace_processor.proto.
const STREAM_MESSAGE = 1;
const RPC = { seq: 1, request: 2, fatalError: 5 };
const APPEND = { method: 1, argument: 101, result: 201, error: 2 };
const FINALIZE = { method: 2, result: 212, error: 1 };
const QUERY = { method: 3, argument: 103, result: 203, error: 2, sql: 1, columns: 1, batch: 3 };
const BATCH = { types: 1, integers: 2, doubles: 3, strings: 5 };
const CELL = { integer: 2, double: 3, string: 4, blob: 5 };

const CHUNK_BYTES = 1 << 22;

// What the engine prints on every run.
const CHATTER = /^\s*(warning: unsupported syscall|Loading trace)/;

function die(message) {
  console.error(message);
  process.exit(1);
}

function parseArguments([folder, ...rest]) {
  let sql, trace;
  while (rest.length) {
    const word = rest.shift();
    if (word === '-Q' || word === '--query-string') {
      sql = rest.shift();
    } else if (word === '-q' || word === '--query-file') {
      const file = rest.shift();
      sql = fs.readFileSync(file === '-' ? 0 : file, 'utf8');
    } else if (word === '-v' || word === '--version') {
      console.log(`Perfetto ${path.basename(folder)} (wasm)`);
      process.exit(0);
    } else if (word.startsWith('-')) {
      die(`unsupported option ${word}`);
    } else {
      trace = word;
    }
  }
  if (!sql || !trace) die('usage: trace-query (-Q SQL | -q FILE) TRACE');
  return { folder, sql, trace };
}

function varint(number) {
  const bytes = [];
  for (; number > 127; number = Math.floor(number / 128)) bytes.push(number % 128 | 128);
  return Buffer.from([...bytes, number]);
}

const numberField = (field, number) => Buffer.concat([varint(field * 8), varint(number)]);
const bytesField = (field, bytes) => Buffer.concat([varint(field * 8 + 2), varint(bytes.length), bytes]);

class Reader {
  constructor(bytes) {
    this.bytes = bytes;
    this.offset = 0;
  }

  get done() {
    return this.offset >= this.bytes.length;
  }

  varint() {
    for (let value = 0n, shift = 0n; ; shift += 7n) {
      const byte = this.bytes[this.offset++];
      value |= BigInt(byte & 127) << shift;
      if (!(byte & 128)) return value;
    }
  }

  value(wireType) {
    if (wireType === 0) return this.varint();
    const length = wireType === 2 ? Number(this.varint()) : wireType === 1 ? 8 : 4;
    this.offset += length;
    return this.bytes.subarray(this.offset - length, this.offset);
  }
}

// Every value of one field, over a list of messages.
function valuesOf(messages, field) {
  const values = [];
  for (const message of messages) {
    for (const reader = new Reader(message); !reader.done; ) {
      const key = Number(reader.varint());
      const value = reader.value(key & 7);
      if (key >> 3 === field) values.push(value);
    }
  }
  return values;
}

function packedVarints(bytes) {
  const values = [];
  for (const reader = new Reader(bytes); !reader.done; ) values.push(reader.varint());
  return values;
}

// Loads the UI's worker script into a stand-in for a browser, and returns a function that makes one call to it.
async function startEngine(folder) {
  // The worker fetches its .wasm with a synchronous request.
  class XMLHttpRequest {
    open(_method, url) {
      this.file = path.join(folder, path.basename(url));
    }

    send() {
      this.response = new Uint8Array(fs.readFileSync(this.file)).buffer;
      this.status = 200;
    }
  }
  const log = (text) => {
    if (!CHATTER.test(text)) console.error(text);
  };
  const worker = {
    console: { log, warn: log, error: log },
    crypto: require('crypto').webcrypto,
    location: { href: 'file:///engine_bundle.js' },
    navigator: { language: 'C' },
    WorkerGlobalScope: class {},
    ...{ XMLHttpRequest, TextDecoder, TextEncoder, URL, performance, setTimeout, clearTimeout },
  };
  worker.self = worker;
  vm.createContext(worker);
  vm.runInContext(fs.readFileSync(path.join(folder, 'engine_bundle.js'), 'utf8'), worker);
  const WorkerBytes = vm.runInContext('Uint8Array', worker);
  await new Promise(setImmediate);

  const replies = [];
  const port = { postMessage: (bytes) => replies.push(Buffer.from(bytes)) };
  worker.onmessage({ data: port });
  let seq = 0;
  return (call, argument) => {
    const request = [numberField(RPC.seq, seq++), numberField(RPC.request, call.method)];
    if (argument) request.push(bytesField(call.argument, argument));
    port.onmessage({ data: new WorkerBytes(bytesField(STREAM_MESSAGE, Buffer.concat(request))) });
    const messages = valuesOf([Buffer.concat(replies.splice(0))], STREAM_MESSAGE);
    const results = valuesOf(messages, call.result);
    const error = [...valuesOf(messages, RPC.fatalError), ...valuesOf(results, call.error)].find((text) => text.length);
    if (error) die(String(error));
    return results;
  };
}

const quoted = (text) => `"${String(text).replaceAll('"', '""')}"`;

// Formatted as trace_processor_shell does.
function cellsOf(batch) {
  const joined = (field) => Buffer.concat(valuesOf([batch], field));
  const integers = packedVarints(joined(BATCH.integers)).values();
  const doubles = new Reader(joined(BATCH.doubles));
  const strings = joined(BATCH.strings).toString().split('\0').values();
  return packedVarints(joined(BATCH.types)).map((type) => {
    switch (Number(type)) {
      case CELL.integer:
        return BigInt.asIntN(64, integers.next().value);
      case CELL.double:
        return doubles.value(1).readDoubleLE().toFixed(6);
      case CELL.string:
        return quoted(strings.next().value);
      case CELL.blob:
        return quoted('<raw bytes>');
      default:
        return quoted('[NULL]');
    }
  });
}

async function main() {
  const { folder, sql, trace } = parseArguments(process.argv.slice(2));
  const call = await startEngine(folder);
  const data = fs.readFileSync(trace);
  for (let offset = 0; offset < data.length; offset += CHUNK_BYTES) {
    call(APPEND, data.subarray(offset, offset + CHUNK_BYTES));
  }
  call(FINALIZE);

  const results = call(QUERY, bytesField(QUERY.sql, Buffer.from(sql)));
  const columns = valuesOf(results.slice(0, 1), QUERY.columns);
  const cells = valuesOf(results, QUERY.batch).flatMap(cellsOf);
  const lines = [columns.map(quoted).join(',')];
  for (let i = 0; i < cells.length; i += columns.length) lines.push(cells.slice(i, i + columns.length).join(','));
  process.stdout.write(`${lines.join('\n')}\n`);
}

main().catch((error) => die(String(error)));
