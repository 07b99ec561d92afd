// Numbers and times, for people.

/** @param {number | null | undefined} value @returns {string} */
export const count = (value) => value?.toLocaleString("en") ?? "–";

/** @param {number} value @returns {string} */
export const rate = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number | null} millis @returns {string} */
export function duration(millis) {
  if (millis === null) return "–";
  if (millis < 999.5) return `${Math.max(0, Math.round(millis))} ms`;
  if (millis < 60_000) return `${(millis / 1000).toFixed(millis < 10_000 ? 1 : 0)} s`;
  const minutes = Math.floor(millis / 60_000);
  if (minutes < 60) return `${minutes} min ${Math.floor(millis / 1000) % 60} s`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ${minutes % 60} min` : `${Math.floor(minutes / 1440)} days`;
}

/** By the daemon's clock, as its logs have it. @param {string | null} time @returns {string} */
export const wallClock = (time) => time?.slice(0, 19).replace("T", " ") ?? "";
