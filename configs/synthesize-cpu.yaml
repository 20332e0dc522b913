# A handful of rows from a small teacher, to see what the data look like.
teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
teacher_dtype: bfloat16
output_dir: runs/synthesize-cpu
seed_rubrics: [configs/rubrics/warmth.yaml, configs/rubrics/concision.json]
num_rubrics: 4
test_share: 0.25
instructions_per_rubric: 1
response_words: 30
critique_words: 40
max_tokens: 130
temperature: 0.7
