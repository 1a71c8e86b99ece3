format: jb-book
root: book/welcome
parts:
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
  - caption: FFT
    numbered: 1
    chapters:
      - file: book/07-slabs-and-pencils
      - file: book/08-real-transforms
  - caption: Attention
    numbered: 1
    chapters:
      - file: book/09-an-sdpa-custom-call
      - file: book/10-splitting-the-sequence
      - file: book/11-rule-tables-and-composites
  - caption: In practice
    numbered: 1
    chapters:
      - file: book/12-naming-shardings
      - file: book/13-training-a-transformer
      - file: book/14-tpus-gpus-and-many-hosts
  - caption: Reference
    chapters:
      - file: book/questions
      - file: book/errors
      - file: book/api
      - file: book/benchmarks
      - file: book/contributing
