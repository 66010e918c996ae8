from bison_jax.commands import main

raise SystemExit(main())
