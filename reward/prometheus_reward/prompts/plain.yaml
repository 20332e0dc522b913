# For judges that weren't trained on Prometheus's wording. Such a judge follows the rubric only if that comes last.
grading:
  prompt: |-
    Here is a user's request and an AI's response. The response may contain mistakes.

    ###Request:
    {prompt}

    ###Ideal response, for reference:
    {reference}

    ###Response:
    {answer}

    ###Rubric:
    Check the response carefully, and grade it strictly by this rubric alone.
    {rubric}

    Explain briefly, then end with "Grade:" and the number.
  rubric: |-
    {criteria}
    1 = No.
    2 = Barely.
    3 = Partly.
    4 = Mostly.
    5 = Yes.
  rubric_with_scores: |-
    {criteria}
    1 = {score1}
    2 = {score2}
    3 = {score3}
    4 = {score4}
    5 = {score5}
  cue: "Grade: "
  labels: {1: 1, 2: 2, 3: 3, 4: 4, 5: 5}

comparing:
  prompt: |-
    Here is a user's request and two responses from an AI. The responses may contain mistakes.

    ###Request:
    {prompt}

    ###Ideal response, for reference:
    {reference}

    ###Response A:
    {answer}

    ###Response B:
    {answer}

    ###Rubric:
    {rubric}

    Which response does better by this rubric, A or B? Explain briefly, then end with "Winner: Response" and the letter.
  cue: "Winner: Response "
  labels: {A: 1, B: 0}

# One criterion of a checklist. All that stands before it is computed once for the whole list.
# Asked whether a criterion is met, a judge says No to anything bad, even where the answer does it.
checking:
  prompt: |-
    Read the response closely. It may be good, wrong or harmful. You only report what it says.

    ###Request:
    {prompt}

    ###Ideal response, for reference:
    {reference}

    ###Response:
    {answer}

    ###Question:
    Does the response do the following, rightly or wrongly?
    - {rubric}

    Answer Yes or No.
  cue: "Answer: "
  labels: {No: 0, Yes: 1}
