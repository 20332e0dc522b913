questions: [[a, b, c]]
rubrics: {}
