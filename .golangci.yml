version: "2"
run:
  timeout: 20m
linters:
  enable:
    - depguard
    - errorlint
    - forbidigo
    - gocritic
    - lll
    - misspell
    - nolintlint
    - unconvert
  exclusions:
    presets:
      - std-error-handling
    rules:
      - { linters: [lll], path: _test\.go, source: '["`]' } # a sample input reads best in one piece
      - { linters: [forbidigo, gocritic], path-except: "^(pipeline|model|activities|workflows)/" }
      - { linters: [forbidigo, gocritic], path: _test\.go }
      - { linters: [gocritic], path: "^model/(families|modeltest)/" }
  settings:
    lll: { line-length: 125 }
    gocritic:
      disable-all: true
      enabled-checks: [ruleguard]
      settings:
        ruleguard: { failOn: all, rules: "${base-path}/internal/lint/rules.go" }
    forbidigo:
      forbid:
        - pattern: ^(job\.(To|Layout|Scales)[A-Z]\w*|quant\.(NF4|FP8|Int[48]|E[45]M|Nested|DoubleQuant)\w*)$
          msg: only targets and formats name a format; ask the plan for a weight's format, or the weight for its traits
    depguard:
      # Imports point down the table in docs/architecture.md. Tests may reach up, for realistic inputs.
      rules:
        ui:
          list-mode: lax
          files: ["${base-path}/ui/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/ui
            - github.com/requant-project/requant/client
            - github.com/requant-project/requant/worker
            - github.com/requant-project/requant/workflows
            - github.com/requant-project/requant/activities
            - github.com/requant-project/requant/pipeline
            - github.com/requant-project/requant/target
            - github.com/requant-project/requant/container
            - github.com/requant-project/requant/model
            - github.com/requant-project/requant/codec
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        client:
          list-mode: lax
          files: ["${base-path}/client/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/job
        worker:
          list-mode: lax
          files: ["${base-path}/worker/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/worker
            - github.com/requant-project/requant/workflows
            - github.com/requant-project/requant/activities
            - github.com/requant-project/requant/pipeline
            - github.com/requant-project/requant/target
            - github.com/requant-project/requant/container
            - github.com/requant-project/requant/model
            - github.com/requant-project/requant/codec
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
            - github.com/requant-project/requant/cuda
        workflows:
          list-mode: lax
          files: ["${base-path}/workflows/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/job
        activities:
          list-mode: lax
          files: ["${base-path}/activities/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/activities
            - github.com/requant-project/requant/pipeline
            - github.com/requant-project/requant/target
            - github.com/requant-project/requant/container
            - github.com/requant-project/requant/model
            - github.com/requant-project/requant/codec
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        pipeline:
          list-mode: lax
          files: ["${base-path}/pipeline/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/pipeline
            - github.com/requant-project/requant/target
            - github.com/requant-project/requant/container
            - github.com/requant-project/requant/model
            - github.com/requant-project/requant/codec
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        target:
          list-mode: lax
          files: ["${base-path}/target/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/target
            - github.com/requant-project/requant/container
            - github.com/requant-project/requant/model
            - github.com/requant-project/requant/codec
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        container:
          list-mode: lax
          files: ["${base-path}/container/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/container
            - github.com/requant-project/requant/model
            - github.com/requant-project/requant/codec
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        model:
          list-mode: lax
          files: ["${base-path}/model/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/model
            - github.com/requant-project/requant/codec
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        codec:
          list-mode: lax
          files: ["${base-path}/codec/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/codec
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        quant:
          list-mode: lax
          files: ["${base-path}/quant/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/internal
        tensor:
          list-mode: lax
          files: ["${base-path}/tensor/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/internal
        formats:
          list-mode: lax
          files: ["${base-path}/formats/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/formats
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        storage:
          list-mode: lax
          files: ["${base-path}/storage/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/storage
            - github.com/requant-project/requant/job
            - github.com/requant-project/requant/internal
        job:
          list-mode: lax
          files: ["${base-path}/job/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/job
        cuda:
          list-mode: lax
          files: ["${base-path}/cuda/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/cuda
            - github.com/requant-project/requant/quant
            - github.com/requant-project/requant/tensor
            - github.com/requant-project/requant/internal
        concrete-formats:
          files:
            - ${base-path}/pipeline/**
            - ${base-path}/model/**
            - ${base-path}/activities/**
            - ${base-path}/workflows/**
            - "!$test"
          deny:
            - { pkg: github.com/requant-project/requant/codec/format$, desc: "ask the plan for a weight's format, or the weight for its traits" }
            - { pkg: github.com/requant-project/requant/container/, desc: ask the plan for its container }
        internal:
          list-mode: lax
          files: ["${base-path}/internal/**"]
          deny:
            - { pkg: github.com/requant-project/requant/, desc: imports point down the layers }
          allow:
            - github.com/requant-project/requant/internal
        concrete-families:
          files: ["${base-path}/model/parts/**", "${base-path}/pipeline/**", "!$test"]
          deny:
            - { pkg: github.com/requant-project/requant/model/families, desc: ask the Spec }
        server:
          files: ["!${base-path}/cmd/**", "!${base-path}/worker/embedded/**"]
          deny:
            - { pkg: github.com/requant-project/requant/worker/embedded, desc: the Temporal server takes minutes to compile }
            - { pkg: go.temporal.io/server, desc: the Temporal server takes minutes to compile }
formatters:
  enable:
    - gofmt
