from bison_jax.cli import main

raise SystemExit(main())
