from vgpud.cli import main

main()
