# The size of the papers' collections: 1,000 rubrics, 20 instructions each, 100,000 graded rows and 200,000 pairs.
# The papers began with 50 seed rubrics; list your own in seed_rubrics, and your domain in topics.
# It loads no weights: the GPUs are those of the teacher's server.
teacher_url: http://127.0.0.1:8000  # A strong chat model under vLLM.
output_dir: runs/synthesize-gpu
num_rubrics: 1000
instructions_per_rubric: 20
