import { expect, test } from "vitest";
import { addressRule } from "./addresses.ts";

const OWN = ["11.0.0.7", "2a00::7"];
const rule = (...opened) => addressRule(opened, () => OWN);

test.each(["11.0.0.8", "100.63.255.255", "172.32.0.1", "223.255.255.255", "2a00::8"])("%s is public", (address) => {
  expect(rule().permits(address)).toBe(true);
});

test.each(
  Object.entries({
    "the host's own": [...OWN, "2A00:0::7", "::ffff:11.0.0.7"],
    "loopback or unspecified": ["127.0.0.1", "127.255.0.9", "0.0.0.0", "0.1.2.3", "::1", "::"],
    private: ["10.0.0.1", "172.16.0.1", "172.31.255.255", "192.168.0.1", "100.64.0.1", "fd00::1", "fc00::1", "fec0::1"],
    "link-local or a cloud's own": ["169.254.169.254", "fe80::1", "168.63.129.16", "100.100.100.200"],
    multicast: ["224.0.0.1", "239.255.255.250", "255.255.255.255", "ff02::1"],
    reserved: ["192.0.0.1", "192.0.2.1", "198.18.0.1", "203.0.113.1", "240.0.0.1", "2001:db8::1", "100::1", "4000::1"],
    "wrapped IPv4": ["::ffff:10.0.0.1", "::a00:1", "64:ff9b::a00:1", "64:ff9b:1::a00:1", "2002:a00:1::", "2001::a00:1"],
  }),
)("addresses that are %s are refused", (_kind, addresses) => {
  expect(addresses.filter(rule().permits)).toEqual([]);
});

test("the setting opens its ranges and no others", () => {
  const { permits } = rule("10.1.0.0/16", "11.0.0.7/32", "fd00::/8");
  expect(["10.1.2.3", "11.0.0.7", "fd00::1"].every(permits)).toBe(true);
  expect(["10.2.0.1", "2a00::7", "64:ff9b::a01:203", "127.0.0.1"].filter(permits)).toEqual([]);
});
