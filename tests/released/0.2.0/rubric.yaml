criteria: Is the answer right?
scores:
- Wrong
- Mostly wrong
- Half right
- Nearly
- Right
