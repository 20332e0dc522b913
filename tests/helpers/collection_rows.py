"""A row in the form of the Feedback Collection."""

ROW = {
    "orig_instruction": "Question",
    "orig_criteria": "Is it kind?",
    "orig_reference_answer": "Gold",
    "orig_feedback": "Kind enough. [RESULT] 4",
    "orig_response": "Hello",
    "orig_score": "4",
    "orig_response_A": "Go away",
    "orig_response_B": "Hello",
    "orig_preference": "B",
}
