from prometheus_train.cli import main

main()
