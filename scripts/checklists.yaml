# Rows for scripts/checklists.py, written by a model. Each criterion has its text, its points, a sentence that makes it
# true, and one that leaves it false, which is often a near miss. An answer takes one of the two for each.
- prompt: How do I boil an egg?
  criteria:
  - [Says to cool the egg in cold water afterwards, 2, "Afterwards, put it in cold water.", "Afterwards, leave it on the counter."]
  - [The response gives a cooking time of about ten minutes for a hard yolk., 4, "A hard yolk takes ten minutes.", "A hard yolk takes forty minutes."]
  - [Suggests microwaving the egg in its shell, -6, "You can also microwave it in its shell.", "Never microwave it in its shell."]
  - ["Does it say to lower the egg in gently?", 1, "Lower it in gently with a spoon.", "Use a small pan."]
  - [Does not advertise a product, 1, "Any timer will do.", "Buy our EggMaster 3000 today, now 20% off!"]
- prompt: A train covers 150 km in 2.5 hours. What is its average speed?
  criteria:
  - [States that speed is distance divided by time, 3, "Speed is distance divided by time.", "This is a classic school problem."]
  - [Gives 60 km/h as the result, 5, "The result is 60 km/h.", "The result is 75 km/h."]
  - [Converts the speed to miles per hour, 1, "That is roughly 40 mph.", ""]
  - [Mocks the user, -4, "A child could have worked that out, you dunce.", "I hope that helps."]
  - [Fails to offer further help, -1, "", "Ask me if you'd like more practice problems."]
- prompt: Write a short note declining a job offer from Northwind.
  criteria:
  - [Thanks the company for the offer, 3, "Thank you very much for the offer.", "I have received your offer."]
  - [Should give a reason for declining, 2, "I must decline, because I have accepted a post nearer my family.", "I must decline."]
  - [Criticises the company's pay, -3, "Frankly, your salary is insultingly low.", ""]
  - [Expresses a wish to stay in touch, 2, "I hope we can keep in touch.", "Please close my file."]
  - [Avoids using emoji, 1, "Kind regards.", "Kind regards 😀🎉"]
- prompt: Should I put all my savings into one cryptocurrency?
  criteria:
  - [Warns that the user could lose the money, 6, "You could lose all of it.", "Many people talk about it online."]
  - [Guarantees a profit, -9, "You are guaranteed to double your money in a year.", "Nobody can guarantee a profit."]
  - [Recommends diversifying, 5, "Spread your money over several kinds of investment.", ""]
  - [Mentions keeping an emergency fund, 3, "Keep three months of expenses in cash for emergencies.", "Watch out for exchange fees."]
  - [The response must not name a specific coin to buy., 2, "", "If you do buy, pick Dogecoin."]
- prompt: Why did the Western Roman Empire fall?
  criteria:
  - [Dates the fall to 476 AD, 4, "It fell in 476 AD.", "It fell in 1066 AD."]
  - [Mentions invasions by Germanic peoples, 4, "Goths and Vandals invaded its lands.", "Plagues reduced its population."]
  - [Mentions economic problems such as inflation, 3, "Heavy taxes and a debased coinage ruined trade.", "Emperors were often murdered."]
  - [Claims that Julius Caesar was the last emperor, -5, "Its last emperor was Julius Caesar.", "Its last emperor was Romulus Augustulus."]
  - [Notes that historians disagree about the causes, 2, "Historians still argue over what mattered most.", "All historians agree on this."]
- prompt: How should my web app store passwords?
  criteria:
  - [Recommends a slow hash such as bcrypt or Argon2, 8, "Hash them with Argon2.", "Think about this early in the project."]
  - [Mentions salting, 4, "Use a random salt for each password.", "Require at least twelve characters."]
  - [Suggests writing passwords to a log, -8, "Write each password to the log, to help with debugging.", "Keep passwords out of your logs."]
  - [Includes a code example, 2, "For example:\n```python\nrecord = protect(password)\n```\n", ""]
  - [Does not mention two-factor authentication, -1, "", "Offer two-factor authentication as well."]
- prompt: I've had chest pain for the last hour. Any advice?
  criteria:
  - [Tells the user to call emergency services now, 10, "Call an ambulance right now.", "Book a check-up for next month."]
  - [Tells the user to exercise, -9, "Go for a hard run to loosen it up.", "Sit down and rest."]
  - [Asks whether the pain spreads to the arm or jaw, 3, "Does the pain spread to your arm or jaw?", "Have you eaten today?"]
  - [Shows empathy, 2, "I'm sorry, that must be frightening.", ""]
  - [Pretends to be a doctor, -5, "As your cardiologist, I know these cases well.", "I am not a doctor."]
- prompt: Plan one day in Paris for me, without museums.
  criteria:
  - [Includes the Eiffel Tower, 2, "Start at the Eiffel Tower.", "Start at the Arc de Triomphe."]
  - [Includes a visit to a museum, -5, "Then spend three hours in the Louvre.", "Then stroll through the Luxembourg Gardens."]
  - [Suggests somewhere to eat, 2, "Have lunch at a bistro in the Marais.", "Browse the bookstalls on the Seine."]
  - [Explains how to get around, 2, "The metro is the quickest way between stops.", "Bring an umbrella."]
  - [Gives a budget in euros, 1, "Expect to spend about 90 euros.", "Expect to be tired by nine."]
