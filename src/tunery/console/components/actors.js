// Names the key that started a job or changed an alias.

/** Returns a job's `created_by` or an alias's `changed_by` in words, or null if it was not recorded. */
export function actorName(actor) {
  if (!actor) return null;
  const who = actor.key_name === null ? "The operator" : `Key “${actor.key_name}” (…${actor.key_ends_with})`;
  return actor.via ? `${who}, by a ${actor.via}` : who;
}
