// Writes a zip in the browser. The same files always give the same bytes, so the server recognises a repeat.

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});
const VERSION = 20;
const UTF8_NAME = 0x800;
const DEFLATED = 8;
const FIRST_DAY = 0x21; // 1 January 1980, the earliest date that a zip can hold

/** Returns a Blob with a zip of `files`, each of which is `[name, blob]`. */
export async function zip(files) {
  const entries = [];
  const listing = [];
  let offset = 0;
  for (const [path, file] of files) {
    const name = new TextEncoder().encode(path);
    const content = new Uint8Array(await file.arrayBuffer());
    const packed = await deflate(content);
    const header = [
      Uint16Array.of(VERSION, UTF8_NAME, DEFLATED, 0, FIRST_DAY),
      Uint32Array.of(crc32(content), packed.size, content.length),
      Uint16Array.of(name.length, 0),
    ];
    const entry = new Blob(["PK\x03\x04", ...header, name, packed]);
    const position = [Uint16Array.of(0, 0, 0), Uint32Array.of(0, offset)]; // after an empty comment and attributes
    listing.push("PK\x01\x02", Uint16Array.of(VERSION), ...header, ...position, name);
    entries.push(entry);
    offset += entry.size;
  }
  const directory = new Blob(listing);
  const end = [Uint16Array.of(0, 0, files.length, files.length), Uint32Array.of(directory.size, offset)];
  return new Blob([...entries, directory, "PK\x05\x06", ...end, Uint16Array.of(0)]);
}

function deflate(bytes) {
  return new Response(new Blob([bytes]).stream().pipeThrough(new CompressionStream("deflate-raw"))).blob();
}

function crc32(bytes) {
  let crc = ~0;
  for (let index = 0; index < bytes.length; index++) crc = CRC_TABLE[(crc ^ bytes[index]) & 0xff] ^ (crc >>> 8);
  return ~crc >>> 0;
}
