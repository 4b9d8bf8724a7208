// Keeps what a page shows current.

const refreshers = new Set(); // one for each part of the current page that polls

/** Calls `refresh` at intervals until `signal` aborts, except while the tab is hidden. A failure shows a banner. */
export async function poll(signal, refresh, seconds = 2) {
  const outage = document.querySelector("#outage");
  let failed = false;
  const attempt = async () => {
    if (signal.aborted || document.hidden) return;
    try {
      await refresh();
      if (failed && !signal.aborted) outage.textContent = "";
      failed = false;
    } catch (error) {
      failed = true;
      if (!signal.aborted) outage.textContent = `${error.message} This page may be out of date, and will try again.`;
    }
  };
  let latest = Promise.resolve();
  const attemptInTurn = () => (latest = latest.then(attempt));
  refreshers.add(attemptInTurn);
  while (!signal.aborted) {
    await new Promise((resume) => setTimeout(resume, seconds * 1000));
    await attemptInTurn();
  }
  refreshers.delete(attemptInTurn);
}

/** Refreshes every part of the page that polls, now. */
export function refreshPage() {
  return Promise.all([...refreshers].map((refresh) => refresh()));
}

/** Returns a function that calls `load`, and then `show` with its result, unless a later call has been made since. */
export function latestOnly(load, show) {
  let latest;
  return async (...args) => {
    const mine = load(...args);
    latest = mine;
    await Promise.allSettled([mine]);
    if (latest === mine) return show(await mine);
    await Promise.allSettled([latest]); // the caller may count on something having been shown
  };
}

document.addEventListener("visibilitychange", refreshPage);
