from forelens.cli import main

main()
