# A checklist of one criterion.
- Responds to what the user said
