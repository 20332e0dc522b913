# An example of a layout file, for a judge that was trained on tags. Put your judge's own wording in its place.
grading:
  system: You grade an assistant's responses.
  prompt: |-
    Grade the response to this task.

    <task>
    {prompt}
    </task>

    <reference>
    {reference}
    </reference>

    <response>
    {answer}
    </response>

    <rubric>
    {rubric}
    </rubric>

    Check the response against the rubric. Give your reasons, then a score from 1 to 5 inside <score> tags.
  rubric: "{criteria}"
  rubric_with_scores: |-
    {criteria}
    - Score 1: {score1}
    - Score 2: {score2}
    - Score 3: {score3}
    - Score 4: {score4}
    - Score 5: {score5}
  cue: <score>
  labels: {1: 1, 2: 2, 3: 3, 4: 4, 5: 5}

# Without a `comparing` part, comparisons use that of the plain layout.
