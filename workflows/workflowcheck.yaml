# Functions that workflowcheck flags and that are deterministic all the same.
decls:
  # The check follows allocation and panics into the runtime, and finds the garbage collector.
  runtime.mallocgc: false
  (*runtime.Frames).Next: false
  # These cache by type and sort the keys of maps.
  encoding/json.Marshal: false
  encoding/json.Unmarshal: false
  (*encoding/json.Decoder).Decode: false
