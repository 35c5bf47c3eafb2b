# Speech recognition. This needs the `audio` extra.
model: openai/whisper-tiny
out: whisper-swiglu
# Audio files, and a metadata.csv with columns `file_name` and `text`.
data: clips/
language: en
# The report shows this clip's transcript, and none from the data.
sample: hello.flac
evaluate:
  data: test_clips/
