// Numbers as people read them.

export const count = (value) => Math.round(value).toLocaleString("en");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const decimal = (value) => (value > 0 && value < 10 ? value.toFixed(1) : count(value));

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${decimal(value / 1024 ** power)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 90) return `${decimal(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// Of a job that is queued or running.
export function stage(status, progress) {
  const { prompt_tokens, prefilled_tokens, generated_tokens, eta_seconds } = progress;
  if (status === "queued" || eta_seconds === null) {
    return `Waiting to read ${plural(prompt_tokens, "token")}`;
  }
  const doing = generated_tokens > 0
    ? `Answering: ${plural(generated_tokens, "token")}`
    : `Reading: ${count(prefilled_tokens)} of ${plural(prompt_tokens, "token")}`;
  return `${doing}, about ${duration(eta_seconds)} left`;
}
