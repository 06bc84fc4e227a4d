/** Builds the guest's files into a container image. It stands apart from the CLI so that its layer is seldom rebuilt. */
import { ensureAssets } from "../src/setup/assets.ts";

await ensureAssets("/var/cache/torpor", console.error);
