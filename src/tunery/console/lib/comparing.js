// Compares values that are plain JSON.

/** Returns whether two values are written the same in JSON. */
export function same(first, second) {
  return JSON.stringify(first) === JSON.stringify(second);
}

/** Compares two values as the server does, which ignores the order of an object's fields and those that are null. */
export function sameToServer(first, second) {
  const tidy = (_, value) => {
    if (value?.constructor !== Object) return value;
    const fields = Object.entries(value).filter(([, field]) => field != null);
    return Object.fromEntries(fields.sort(([one], [other]) => (one < other ? -1 : 1)));
  };
  return JSON.stringify(first, tidy) === JSON.stringify(second, tidy);
}
