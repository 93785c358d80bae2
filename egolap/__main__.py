from egolap.cli import main

main()
