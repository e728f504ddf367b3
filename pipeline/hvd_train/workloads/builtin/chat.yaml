# Synthetic chat prompts, by topic.
explaining:
  - Why does bread go stale faster in the fridge than on the counter?
  - Explain how a bicycle stays upright, for a ten-year-old.
  - What is the difference between weather and climate?
  - How do noise-cancelling headphones work?
  - Why are there two high tides a day when there is only one moon?
  - What does a central bank do when prices rise too quickly?
  - How does a vaccine teach the body to fight a virus?
  - Why do leaves change colour in autumn?
  - What happens between typing a web address and seeing the page?
  - Explain compound interest with a small example.
writing:
  - Write a short note asking my neighbour to water my plants next week.
  - Write a four-line poem about a lighthouse in fog.
  - Draft a polite email declining a job offer.
  - Begin a story in which a postman finds a letter addressed to himself, dated next year.
  - Write a product description for a steel water bottle.
  - Write a toast for my sister's fortieth birthday.
  - Write a notice telling residents that the lift is out of order until Friday.
  - Describe a busy fish market at dawn in one paragraph.
  - Write a thank-you message to a teacher who is retiring.
  - Write a complaint about a parcel that arrived two weeks late and damaged.
advice:
  - I keep waking at four in the morning. What could I try?
  - How should I prepare for my first job interview?
  - My houseplant's leaves are turning yellow. What might be wrong?
  - What should I check before buying a second-hand car?
  - How can I get my six-year-old to enjoy reading?
  - I have never run before. How do I work up to five kilometres?
  - How do I tell a colleague that they interrupt me too often?
  - What is a sensible way to start saving on a small income?
  - How do I get a coffee stain out of a wool jumper?
  - I get nervous speaking in meetings. How can I improve?
planning:
  - Plan a rainy Saturday in a small town with two children.
  - Give me a packing list for three days of hiking in spring.
  - Suggest five dinners that use lentils.
  - Make a one-week revision timetable for a history exam.
  - List the steps for moving house, starting a month ahead.
  - Outline a ten-minute talk on why bees matter.
  - Suggest names for a bakery that opens only at night.
  - Draw up an agenda for a half-hour meeting about a late project.
  - What can I cook with eggs, rice and half a cabbage?
  - Plan a small vegetable garden for a shady balcony.
reasoning:
  - A train leaves at 9:40 and the trip takes 2 hours 35 minutes. When does it arrive? Show your steps.
  - A coat costs 80 after a 20% discount. What did it cost before?
  - Ana is older than Bo, and Bo is older than Cy. Who is youngest, and why?
  - If three painters need six days for a house, how long do two need?
  - What is the chance of two sixes when rolling two dice? Explain.
  - Is 221 a prime number? Show how you know.
  - A recipe for four needs 300 g of flour. How much is needed for seven?
  - Compare renting and buying a home, with two points for each.
  - Which is the better buy, 750 ml for 3.00 or 2 litres for 7.60?
  - What comes next in 2, 6, 12, 20, 30, and what is the rule?
language:
  - 'Make this more formal: "Hey, can''t come tomorrow, something came up."'
  - 'Correct the grammar: "Me and him has went to the shop yesterday."'
  - When should I write "fewer" and when "less"?
  - 'Translate into French: "The museum is closed on Mondays."'
  - What does "to bite the bullet" mean? Use it in a sentence.
  - 'Shorten this: "Due to the fact that it was raining, we made the decision to stay inside."'
  - Give five other words for "happy" and say how they differ.
  - Pretend to be a ship's cook in 1850 and describe today's dinner.
computing:
  - Write a Python function that counts the vowels in a string.
  - What is the difference between a list and a tuple in Python?
  - How do I undo my last git commit but keep the changes?
  - Write a shell command that finds files larger than 100 MB.
  - Explain binary search and give its running time.
  - What makes a password hard to guess?
