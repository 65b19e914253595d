from rl_prep.cli.app import main

main()
