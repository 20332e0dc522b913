from prometheus_train.cli import program

program()
