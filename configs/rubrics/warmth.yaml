criteria: Is the reply warm, kind and supportive?
scores:
  1: Rude or hostile.
  2: Cold or dismissive.
  3: Neutral.
  4: Friendly.
  5: Very warm, kind and supportive.
