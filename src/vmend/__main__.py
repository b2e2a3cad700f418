from vmend.cli import main

raise SystemExit(main())
