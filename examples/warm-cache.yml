# A GitHub workflow that warms the cache on each push. Copy it to .github/workflows/ in your model's repository.
name: Warm the compile cache
on:
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  warm:
    runs-on: ubuntu-latest
    env:
      HLOKILN_URL: ${{ vars.HLOKILN_URL }}
      HLOKILN_TOKEN: ${{ secrets.HLOKILN_TOKEN }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - name: Record the modules of one step, at production's shapes
        run: HLOKILN_RECORD=recorded python train.py --steps 1
      - run: hlokiln warm recorded --target x86-64-v3 --target x86-64-v4 --target x86-64-vnni --target x86-64-zen4 --junit warm.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: warm-report
          path: warm.xml
