from lpadp.cli import main

main()
