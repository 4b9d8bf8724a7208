// Puts the API's messages into the screen's language.

/** Rewords a message from the server. `fields` has `[parameter, control]` for each field that is on the screen. */
export function plainWords(message, fields = []) {
  const labels = new Map(fields.map(([param, control]) => [param, `“${control.ariaLabel}”`]));
  // Only a name that cannot be an ordinary word is replaced. Text in quotation marks is the user's own.
  return message.replace(
    /"[^"]*"|(?<!\w)'[^']*'|\b[a-z]+(?:(?:_[a-z]+)+|\[\w+\])/g,
    (word) => labels.get(word) ?? word,
  );
}
