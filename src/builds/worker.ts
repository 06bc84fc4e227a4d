import { hasCode } from "../schema/errors.ts";
import { parseDockerfile } from "./dockerfile.ts";
import type { Plan } from "./plan.ts";

/** An error loses its class on its way between threads, so a refusal is given as a result. */
export type Parsed = { plan: Plan } | { refusal: string };

export default ({ text, target }: { text: string; target: string | undefined }): Parsed => {
  try {
    return { plan: parseDockerfile(text, target) };
  } catch (error) {
    if (hasCode(error, "invalid_request")) return { refusal: error.message };
    throw error;
  }
};
