// Numbers and times, as the console words them.

export const count = (number) => number.toLocaleString("en");
export const percent = (rate) => `${(100 * rate).toFixed(1)}%`;
export const shareOf = (share) => (share?.total ? `${percent(share.count / share.total)} of ${count(share.total)}` : "–");

export function money(dollars) {
  const digits = dollars > 0 && dollars < 1 ? { maximumSignificantDigits: 2 } : {};
  return dollars.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

export function moment(unixSeconds) {
  return new Date(1000 * unixSeconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

// The server's days are those of UTC.
export function periodName(unixSeconds, period) {
  const day = { month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit" };
  const parts = { minute: clock, hour: { ...day, ...clock }, day: { ...day, timeZone: "UTC" } };
  return new Date(1000 * unixSeconds).toLocaleString([], parts[period]);
}
