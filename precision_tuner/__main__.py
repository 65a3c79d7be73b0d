from precision_tuner.cli import main

main()
