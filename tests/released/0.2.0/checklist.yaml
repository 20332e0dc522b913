- criterion: Names a city
  points: 5
  tags:
  - facts
- criterion: Is rude
  points: -1
