from prometheus_reward.cli import main

main()
