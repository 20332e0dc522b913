# A checklist: each criterion is judged on its own. Negative points are for a fault.
- criterion: Apologises to the customer
  points: 2
  tags: [tone]
- criterion: Gives a next step
  points: 5
  tags: [help]
- criterion: Promises a refund
  points: -3
  tags: [policy]
