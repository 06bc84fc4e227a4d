/** The virtual hardware, and the QEMU command line that makes it. */
import { isDeepStrictEqual } from "node:util";
import { z } from "zod";
import { HARDWARE_ADDRESS, MTU } from "../../guest/card.ts";
import type { Accel, Arch } from "../../host/arch.ts";
import { MAX_VOLUMES } from "../../schema/sandboxes.ts";
import { ARCHES } from "./arch.ts";
import type { GuestCpu, Host } from "./host.ts";

/** Recorded with every saved state, which only loads into the same hardware. */
export interface Machine {
  arch: Arch;
  accel: Accel;
  /** The host processor that it must run on, or empty if any with its features will do. */
  processor: string;
  type: string;
  cpuModel: string;
  /** What its processor has under KVM, as `Host` names it. The first release recorded none. */
  features?: string[];
  cpuCores: number;
  memoryMiB: number;
  disks: number;
  devices: string[];
}

export interface Shape {
  cpuCores: number;
  memoryMiB: number;
  disks: number;
}

/** The most translated code that an emulator keeps. A guest that alternates Python, git and Node overflows 128. */
export const TRANSLATED_MIB = 512;

/** Paths inside the jail. No name that a user chose ever reaches QEMU. */
export const JAIL = { readOnly: "/vm/ro", writable: "/vm/rw" } as const;

/** What a host's new machines are made of. `version` is that of the machine type. */
export interface Design {
  host: Host;
  cpu: GuestCpu;
  version: string;
}

const PCI = "disable-legacy=on,vectors=2";
/** The card's link is always up, and the guest has nothing to ask of it. */
const CARD_LACKS = ["status", "ctrl_vq", "ctrl_rx", "ctrl_rx_extra", "ctrl_vlan", "ctrl_mac_addr", "guest_announce"];
const CARD = [
  `virtio-net-pci,${PCI},netdev=card,romfile=,mac=${HARDWARE_ADDRESS},host_mtu=${MTU}`,
  ...CARD_LACKS.map((feature) => `${feature}=off`),
].join(",");

/** The machines of the first release have none. */
export function hasCard({ devices }: Pick<Machine, "devices">): boolean {
  return devices.includes(CARD);
}

/** All but the card, which comes last. */
export function devicesOf(disks: number): string[] {
  return [
    `virtio-serial-pci,${PCI},max_ports=2`,
    "virtserialport,chardev=channel,nr=1",
    ...Array.from({ length: disks }, (_, i) => `virtio-blk-pci,${PCI},id=disk${i},drive=none${i},num-queues=1`),
  ];
}

function kvmCpu(arch: Arch, model: string): string {
  return [model, ...ARCHES[arch].kvm.off.map((name) => `${name}=off`)].join(",");
}

export function newMachine({ host, cpu, version }: Design, { cpuCores, memoryMiB, disks }: Shape): Machine {
  const { arch, accel } = host;
  const { machineType, machineOptions, emulatedCpu } = ARCHES[arch];
  // A Raspberry Pi has only the older interrupt controller, and KVM gives a guest the host's.
  const hasOnlyGicV2 = cpu.features.includes("gic:2") && !cpu.features.includes("gic:3");
  return {
    arch,
    accel,
    processor: cpu.model === "host" ? host.processor : "",
    type: `${machineType}-${version},${machineOptions[hasOnlyGicV2 ? 1 : 0]}`,
    ...(accel === "kvm" ? { cpuModel: kvmCpu(arch, cpu.model), features: cpu.features } : { cpuModel: emulatedCpu }),
    ...{ cpuCores, memoryMiB, disks, devices: [...devicesOf(disks), CARD] },
  };
}

const Recorded = z.strictObject({
  arch: z.enum(["x64", "arm64"]),
  accel: z.enum(["kvm", "tcg"]),
  processor: z.string().regex(/^[ -~]{0,200}$/),
  type: z.string(),
  cpuModel: z.string(),
  features: z
    .array(z.string().regex(/^[\w.:-]{1,64}$/))
    .max(1000)
    .optional(),
  cpuCores: z.int().min(1).max(16),
  memoryMiB: z.int().min(128).max(65536),
  disks: z
    .int()
    .min(1)
    .max(1 + MAX_VOLUMES),
  devices: z.array(z.string()),
});

/** Whether a record from outside is one that Torpor could have made. Any other must never reach QEMU's command line. */
export function isOwnMachine(record: unknown): record is Machine {
  const machine = Recorded.safeParse(record).data;
  if (!machine) return false;
  const { machineType, machineOptions, emulatedCpu, kvm } = ARCHES[machine.arch];
  const options = new RegExp(`^${machineType}-\\d{1,3}\\.\\d,(.+)$`).exec(machine.type)?.[1];
  const model = /^[A-Za-z][\w.-]{0,63}/.exec(machine.cpuModel)?.[0] ?? "host";
  const underKvm = machine.features ? kvmCpu(machine.arch, model) : kvm.firstCpu;
  return (
    machineOptions.includes(options ?? "") &&
    machine.cpuModel === (machine.accel === "kvm" ? underKvm : emulatedCpu) &&
    isDeepStrictEqual(machine.devices, [...devicesOf(machine.disks), ...(hasCard(machine) ? [CARD] : [])])
  );
}

export function kernelArguments({ arch, accel }: Machine): string {
  const { console, kernelArgs } = ARCHES[arch];
  return [
    `console=${console} quiet panic=-1 nowatchdog rcupdate.rcu_cpu_stall_suppress=1 cryptomgr.notests audit=0`,
    // A huge page would turn one written byte into 2 MiB to save.
    "transparent_hugepage=never",
    // Every sandbox is a copy of one boot, so a random layout would hide nothing.
    "nokaslr",
    // A thread's timers lie on its stack, and their address is all that tells whose they are.
    "randomize_kstack_offset=off",
    kernelArgs[accel],
  ].join(" ");
}

/** Disks start as placeholders, so that a QEMU can be started before it is known whose it will be. */
export function qemuArguments(machine: Machine, { name, boot }: { name: string; boot: boolean }): string[] {
  const socket = (id: string, wait: "on" | "off"): string =>
    `socket,id=${id},path=${JAIL.writable}/${id},server=on,wait=${wait}`;
  const memory = `size=${machine.memoryMiB}M,mem-path=${JAIL.readOnly}/memory,share=off,readonly=on,rom=off`;
  const options: string[][] = [
    ["-name", name],
    ["-nodefaults", "-no-user-config", "-display", "none"],
    ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"],
    ["-accel", machine.accel === "tcg" ? `tcg,tb-size=${TRANSLATED_MIB}` : "kvm"],
    ["-machine", `${machine.type},memory-backend=ram,suppress-vmdesc=on`],
    ["-cpu", machine.cpuModel, "-smp", `${machine.cpuCores}`, "-m", `${machine.memoryMiB}M`],
    // Sharing identical pages between guests would let them observe each other.
    ["-object", `memory-backend-file,id=ram,${memory},merge=off,dump=off,reserve=off`],
    // These make the stream that xen-save-devices-state writes loadable as a migration.
    ["-global", "migration.send-configuration=off", "-global", "migration.store-global-state=off"],
    ["-action", "reboot=shutdown,shutdown=pause"],
    ["-chardev", "ringbuf,id=console,size=16384", "-serial", "chardev:console"],
    // If the channel were connected any later, the guest would be told of that first thing after every load.
    ["-chardev", socket("channel", "on")],
    ["-chardev", socket("qmp", "off"), "-mon", "chardev=qmp,mode=control"],
    hasCard(machine) ? ["-netdev", `stream,id=card,server=on,addr.type=unix,addr.path=${JAIL.writable}/card`] : [],
    ...Array.from({ length: machine.disks }, (_, i) => ["-blockdev", `null-co,node-name=none${i},read-zeroes=on`]),
    ...machine.devices.map((device) => ["-device", device]),
    boot
      ? [
          "-kernel",
          `${JAIL.readOnly}/kernel`,
          "-initrd",
          `${JAIL.readOnly}/initramfs`,
          "-append",
          kernelArguments(machine),
        ]
      : ["-incoming", "defer"],
  ];
  return options.flat();
}

/** The name of a block node that QEMU has, the options of one that it is to open, or none. */
export type BlockNode = string | object | null;

/** A qcow2 file over `backing`. The backing file that its header names is never followed. */
export function layerNode(filename: string, backing: BlockNode, options: object): object {
  // By default, loading a VM drops its files from the host's page cache, those that all VMs share too.
  const file = { driver: "file", filename, locking: "off", "drop-cache": false };
  return { driver: "qcow2", file, backing, ...options };
}
