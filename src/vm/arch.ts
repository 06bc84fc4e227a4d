/** Everything that differs between x86-64 and arm64 guests. */

export type Arch = "x64" | "arm64";
export type Accel = "kvm" | "tcg";

export interface ArchFacts {
  qemu: string;
  qemuPackage: string;
  debian: string;
  /** Versioned, so that a saved state loads in every later QEMU. */
  machineType: string;
  cpuModel: Record<Accel, string>;
  console: string;
  kernelArgs: Record<Accel, string>;
  oDirectory: number;
}

/** An emulator translates afresh after every load, so the guest's kernel leaves out what it can. */
const LEAN = [
  "mitigations=off psi=0 hardened_usercopy=off randomize_kstack_offset=off lsm=landlock,yama",
  // What a command frees is then cleared up later, and not before its answer.
  "rcu_nocbs=all rcutree.enable_rcu_lazy=1",
].join(" ");

export const ARCHES: Record<Arch, ArchFacts> = {
  x64: {
    qemu: "qemu-system-x86_64",
    qemuPackage: "qemu-system-x86",
    debian: "amd64",
    machineType: "pc-q35-8.2,sata=off,smbus=off,i8042=off,vmport=off,smm=off",
    // Both are x86-64-v2 or better, which current distributions and Python wheels assume.
    cpuModel: { kvm: "Haswell-v4", tcg: "Westmere-v1" },
    console: "ttyS0",
    kernelArgs: {
      kvm: "no_timer_check",
      // An emulated TSC runs at the host's rate, which is measured once at boot and differs between hosts. The HPET's is fixed.
      tcg: `no_timer_check clocksource=hpet tsc=reliable ${LEAN}`,
    },
    oDirectory: 0o200000,
  },
  arm64: {
    qemu: "qemu-system-aarch64",
    qemuPackage: "qemu-system-arm",
    debian: "arm64",
    machineType: "virt-8.2,gic-version=3",
    // KVM on Arm runs no named model.
    cpuModel: { kvm: "host", tcg: "cortex-a72" },
    console: "ttyAMA0",
    kernelArgs: { kvm: "", tcg: LEAN },
    oDirectory: 0o40000,
  },
};

export function hostArch(): Arch {
  if (process.arch === "x64" || process.arch === "arm64") return process.arch;
  throw new Error(`Torpor runs on x86-64 and arm64, and this machine is ${process.arch}.`);
}
