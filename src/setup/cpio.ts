export interface CpioEntry {
  name: string;
  /** File type and permissions, as in stat(2). */
  mode: number;
  data?: Buffer;
  device?: { major: number; minor: number };
}

const padded = (bytes: Buffer): Buffer => Buffer.concat([bytes, Buffer.alloc(-bytes.length & 3)]);

/** A "newc" archive, all owned by root and with no dates, so that equal entries give equal bytes. */
export function packCpio(entries: CpioEntry[]): Buffer {
  const records = [...entries, { name: "TRAILER!!!", mode: 0 }].flatMap((entry: CpioEntry, index) => {
    const { name, mode, data = Buffer.alloc(0), device = { major: 0, minor: 0 } } = entry;
    const [inode, uid, gid, links, mtime, checksum] = [index + 1, 0, 0, 1, 0, 0];
    const nameSize = Buffer.byteLength(name) + 1;
    const header = [
      inode,
      mode,
      uid,
      gid,
      links,
      mtime,
      data.length,
      0,
      0,
      device.major,
      device.minor,
      nameSize,
      checksum,
    ];
    const fields = header.map((field) => field.toString(16).padStart(8, "0")).join("");
    return [padded(Buffer.from(`070701${fields}${name}\0`)), padded(data)];
  });
  return Buffer.concat(records);
}
