/**
 * Under emulation, translating one timer tick takes as long as all else that a loaded guest does before it answers. So
 * the first tick comes a little late, as it would on a busy host. Only the timer moves, and no clock does.
 */

const LATE_BY_NS = 16_000_000n;

/** The head of the first x86 CPU's interrupt controller in QEMU's stream: its name, instance 0, and version 3. */
const APIC = Buffer.from("\x04apic\0\0\0\0\0\0\0\x03", "latin1");
/** The last two fields are when the guest wants the timer to fire, and when it will, or -1. */
const FIELD_BYTES = 181;
const SECTION_FOOTER = 0x7e;

/** Changes a device state in place. One that has no such timer, as on arm64, stays as it is. */
export function delayFirstTick(devices: Uint8Array): void {
  const bytes = Buffer.from(devices.buffer, devices.byteOffset, devices.length);
  const head = bytes.indexOf(APIC);
  const end = head + APIC.length + FIELD_BYTES;
  if (head < 0 || bytes[end] !== SECTION_FOOTER) return;
  const [wanted, expiry] = [bytes.readBigInt64BE(end - 16), bytes.readBigInt64BE(end - 8)];
  // Counted from the first, so that the delays of quick pauses and resumes do not add up.
  if (expiry >= 0n && wanted < 2n ** 62n) bytes.writeBigInt64BE(wanted + LATE_BY_NS, end - 8);
}
