format: jb-book
root: book/welcome
parts:
  - caption: Quick start
    chapters:
      - file: book/your-own-kernel
  - caption: Foundations
    numbered: 1
    chapters:
      - file: book/01-shardings-and-collectives
      - file: book/02-an-opaque-op
  - caption: Matmul
    numbered: 1
    chapters:
      - file: book/03-a-rule-and-a-callback
      - file: book/04-the-three-callbacks
      - file: book/05-when-shardings-disagree
      - file: book/06-the-finished-primitive
  - caption: Inside the package
    chapters:
      - file: book/the-engine-in-one-page
  - caption: Practice
    chapters:
      - file: book/predicting-collectives
  - caption: FFT
    numbered: 1
    chapters:
      - file: book/07-slabs-and-pencils
      - file: book/08-real-transforms
  - caption: Stencils
    chapters:
      - file: book/stencils-and-halos
  - caption: Attention
    numbered: 1
    chapters:
      - file: book/09-an-sdpa-custom-call
      - file: book/10-splitting-the-sequence
      - file: book/11-rule-tables-and-composites
  - caption: Decoding
    chapters:
      - file: book/paged-attention
  - caption: Models and hardware
    numbered: 1
    chapters:
      - file: book/12-naming-shardings
      - file: book/13-training-a-transformer
      - file: book/14-tpus-gpus-and-many-hosts
  - caption: Recipes
    chapters:
      - file: book/recipes
  - caption: Reference
    chapters:
      - file: book/cheat-sheet
      - file: book/questions
      - file: book/errors
      - file: book/api
      - file: book/benchmarks
      - file: book/changelog
      - file: book/contributing
