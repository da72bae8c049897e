from k3rl_pipelines.cli import main

main()
