from patchwire.cli import main

main()
