/** How commands start in an image. */
export interface ImageConfig {
  env: Record<string, string>;
  /** As OCI writes it: `name`, `uid`, `name:group` or `uid:gid`. */
  user: string;
  /** Empty means the user's home. */
  workdir: string;
}
