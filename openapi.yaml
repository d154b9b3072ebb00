openapi: 3.1.0
info:
  title: hlokiln
  summary: Compiles XLA HLO modules to native code, and caches the result.
  version: 0.1.0
paths:
  /compile:
    post:
      summary: Compile Module
      description: Compile a module, or find it in the cache.
      operationId: compile
      responses:
        '200':
          description: 'A description of the artifact, or with `Accept: application/octet-stream`
            the artifact.'
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Compiled'
            application/octet-stream:
              schema:
                type: string
                format: binary
          headers:
            Hlokiln-Cache:
              schema:
                type: string
                enum:
                - miss
                - hit
                - joined
            Hlokiln-Why:
              description: When the reply is the artifact, the `why` field as JSON.
              schema:
                type: string
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '202':
          description: 'With `Prefer: respond-async`, a job to poll.'
          headers:
            Location:
              schema:
                type: string
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Job'
        '400':
          description: The body cannot be read as a module.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '408':
          description: The body took too long to arrive.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '413':
          description: The body or the module is past a size limit.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '415':
          description: The Content-Encoding is not gzip or zstd.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '422':
          description: The module, target or options are invalid or unsupported, or
            the job ran past a limit or killed its workers.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '429':
          description: The queue is full, or the node has no memory to spare for the
            body.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
      parameters:
      - name: target
        in: query
        schema:
          type: string
          enum:
          - host
          - x86-64-v2
          - x86-64-v3
          - x86-64-v4
          - x86-64-vnni
          - x86-64-zen4
          - aarch64
          - sm_80
          - sm_90
          default: host
      - name: options
        in: query
        content:
          application/json:
            schema:
              type: object
              properties:
                allow_excess_precision:
                  type: boolean
                  default: false
                allow_contraction:
                  type: boolean
                  default: true
              additionalProperties: false
      - name: Prefer
        in: header
        schema:
          type: string
          enum:
          - respond-async
      requestBody:
        required: true
        description: The body may be compressed, with a Content-Encoding of gzip or
          zstd.
        content:
          application/json:
            schema:
              anyOf:
              - type: object
                properties:
                  module:
                    anyOf:
                    - type: object
                      description: xla.HloModuleProto in protobuf's JSON mapping.
                    - type: string
                      description: HLO text, or StableHLO as MLIR text.
                  target:
                    type: string
                    enum:
                    - host
                    - x86-64-v2
                    - x86-64-v3
                    - x86-64-v4
                    - x86-64-vnni
                    - x86-64-zen4
                    - aarch64
                    - sm_80
                    - sm_90
                    default: host
                  options:
                    type: object
                    properties:
                      allow_excess_precision:
                        type: boolean
                        default: false
                      allow_contraction:
                        type: boolean
                        default: true
                    additionalProperties: false
                required:
                - module
                additionalProperties: false
              - type: object
                description: xla.HloModuleProto in protobuf's JSON mapping.
              - type: string
                description: HLO text, or StableHLO as MLIR text.
            examples:
              text:
                value:
                  module: "HloModule square\n\nENTRY main {\n  x = f32[4] parameter(0)\n\
                    \  ROOT y = f32[4] multiply(x, x)\n}\n"
                  target: x86-64-v3
              proto:
                value:
                  module:
                    name: square
                    entryComputationId: '1'
                    computations:
                    - name: main
                      id: '1'
                      rootId: '2'
                      instructions:
                      - name: x
                        id: '1'
                        opcode: parameter
                        shape:
                          elementType: F32
                          dimensions:
                          - '4'
                          layout:
                            minorToMajor:
                            - '0'
                      - name: y
                        id: '2'
                        opcode: multiply
                        shape:
                          elementType: F32
                          dimensions:
                          - '4'
                          layout:
                            minorToMajor:
                            - '0'
                        operandIds:
                        - '1'
                        - '1'
                  options:
                    allow_excess_precision: true
              bare:
                value:
                  name: square
                  entryComputationId: '1'
                  computations:
                  - name: main
                    id: '1'
                    rootId: '2'
                    instructions:
                    - name: x
                      id: '1'
                      opcode: parameter
                      shape:
                        elementType: F32
                        dimensions:
                        - '4'
                        layout:
                          minorToMajor:
                          - '0'
                    - name: y
                      id: '2'
                      opcode: multiply
                      shape:
                        elementType: F32
                        dimensions:
                        - '4'
                        layout:
                          minorToMajor:
                          - '0'
                      operandIds:
                      - '1'
                      - '1'
          text/plain:
            schema:
              type: string
              description: HLO text, or StableHLO as MLIR text.
            examples:
              text:
                value: "HloModule square\n\nENTRY main {\n  x = f32[4] parameter(0)\n\
                  \  ROOT y = f32[4] multiply(x, x)\n}\n"
              stablehlo:
                value: "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {\n  %y\
                  \ = stablehlo.multiply %x, %x : tensor<4xf32>\n  return %y : tensor<4xf32>\n\
                  }\n"
          application/x-protobuf:
            schema:
              type: string
              format: binary
          application/octet-stream:
            schema:
              type: string
              format: binary
              description: StableHLO as MLIR bytecode, or a serialised jax.export.
  /artifacts/{key}:
    get:
      summary: Get Artifact
      description: Return the artifact's bytes, which never change.
      operationId: artifact
      parameters:
      - name: key
        in: path
        required: true
        schema:
          type: string
          description: The `key` of a reply from `POST /compile`.
          title: Key
        description: The `key` of a reply from `POST /compile`.
      responses:
        '200':
          description: Content that never changes.
          content:
            application/octet-stream: {}
          headers:
            ETag:
              schema:
                type: string
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '304':
          description: 'The client already has this content: If-None-Match has its
            ETag.'
        '404':
          description: The artifact, entry, pin or job does not exist.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
  /artifacts/{key}/{part}:
    get:
      summary: Get Part
      description: Return the artifact's manifest as JSON, or one of its listings
        as text.
      operationId: artifact_part
      parameters:
      - name: key
        in: path
        required: true
        schema:
          type: string
          description: The `key` of a reply from `POST /compile`.
          title: Key
        description: The `key` of a reply from `POST /compile`.
      - name: part
        in: path
        required: true
        schema:
          type: string
          enum:
          - manifest
          - hlo
          - optimized-hlo
          - llvm
          - asm
          title: Part
      responses:
        '200':
          description: Content that never changes.
          content:
            text/plain: {}
            application/json: {}
          headers:
            ETag:
              schema:
                type: string
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '304':
          description: 'The client already has this content: If-None-Match has its
            ETag.'
        '404':
          description: The artifact, entry, pin or job does not exist.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
        '422':
          description: The module, target or options are invalid or unsupported, or
            the job ran past a limit or killed its workers.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '429':
          description: The queue is full, or the node has no memory to spare for the
            body.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
  /jobs/{id}:
    get:
      summary: Get Job
      description: 'Return the state of a job that `POST /warm`, or `POST /compile`
        with `Prefer: respond-async`, has started.'
      operationId: job
      parameters:
      - name: id
        in: path
        required: true
        schema:
          type: string
          title: Id
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Job'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '404':
          description: The artifact, entry, pin or job does not exist.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
  /stats:
    get:
      summary: Get Stats
      description: Return the totals for all the nodes that share the cache.
      operationId: stats
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Stats'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
  /targets:
    get:
      summary: Get Targets
      description: List the targets that this node compiles for.
      operationId: targets
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Targets'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
  /healthz:
    get:
      summary: Get Health
      description: Answer 200 while the process is alive.
      operationId: health
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Health'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
  /readyz:
    get:
      summary: Get Readiness
      description: Answer 200 if this node's processes have started and the store
        answers as the primary.
      operationId: readiness
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Health'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
  /metrics:
    get:
      summary: Get Metrics
      description: Return this node's metrics, for Prometheus.
      operationId: metrics
      responses:
        '200':
          description: Successful Response
          content:
            text/plain:
              schema:
                type: string
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
  /entries:
    get:
      summary: List Entries
      description: List entries, most recently used first.
      operationId: entries
      parameters:
      - name: search
        in: query
        required: false
        schema:
          type: string
          description: Part of the module's name or a twin's, ignoring case, or the
            start of the key.
          default: ''
          title: Search
        description: Part of the module's name or a twin's, ignoring case, or the
          start of the key.
      - name: target
        in: query
        required: false
        schema:
          type: string
          description: Only entries for this target.
          default: ''
          title: Target
        description: Only entries for this target.
      - name: limit
        in: query
        required: false
        schema:
          type: integer
          maximum: 1000
          minimum: 1
          default: 100
          title: Limit
      - name: cursor
        in: query
        required: false
        schema:
          type: integer
          maximum: 1099511627776
          minimum: 0
          description: The `next` field of the previous page.
          default: 0
          title: Cursor
        description: The `next` field of the previous page.
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Entries'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '422':
          description: The module, target or options are invalid or unsupported, or
            the job ran past a limit or killed its workers.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
  /entries/{key}:
    get:
      summary: Get Entry
      description: 'Return an entry''s record: its module''s name, the compile''s
        timings, and why it was a miss.'
      operationId: entry
      parameters:
      - name: key
        in: path
        required: true
        schema:
          type: string
          description: The `key` of a reply from `POST /compile`.
          title: Key
        description: The `key` of a reply from `POST /compile`.
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Record'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '404':
          description: The artifact, entry, pin or job does not exist.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
    delete:
      summary: Delete Entry
      description: Remove an entry that has no pins.
      operationId: delete_entry
      parameters:
      - name: key
        in: path
        required: true
        schema:
          type: string
          description: The `key` of a reply from `POST /compile`.
          title: Key
        description: The `key` of a reply from `POST /compile`.
      responses:
        '204':
          description: Successful Response
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '404':
          description: The artifact, entry, pin or job does not exist.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '409':
          description: The entry is pinned and cannot be deleted, or lacks the large
            constants that a pin needs.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
  /pins:
    get:
      summary: List Pins
      description: List every pin.
      operationId: pins
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Pins'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
  /pins/{label}/{key}:
    put:
      summary: Pin Entry
      description: Pin an entry. The pin keeps the module from the artifact's HLO
        listing.
      operationId: pin
      parameters:
      - name: label
        in: path
        required: true
        schema:
          type: string
          pattern: ^[A-Za-z0-9][A-Za-z0-9._+-]{0,127}$
          description: A name for a group of pins, such as the name of a release.
          title: Label
        description: A name for a group of pins, such as the name of a release.
      - name: key
        in: path
        required: true
        schema:
          type: string
          description: The `key` of a reply from `POST /compile`.
          title: Key
        description: The `key` of a reply from `POST /compile`.
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Pin'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '404':
          description: The artifact, entry, pin or job does not exist.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '409':
          description: The entry is pinned and cannot be deleted, or lacks the large
            constants that a pin needs.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '422':
          description: The module, target or options are invalid or unsupported, or
            the job ran past a limit or killed its workers.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '429':
          description: The queue is full, or the node has no memory to spare for the
            body.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
    delete:
      summary: Unpin Entry
      description: Remove one pin. The entry stays until it is evicted.
      operationId: unpin
      parameters:
      - name: label
        in: path
        required: true
        schema:
          type: string
          pattern: ^[A-Za-z0-9][A-Za-z0-9._+-]{0,127}$
          description: A name for a group of pins, such as the name of a release.
          title: Label
        description: A name for a group of pins, such as the name of a release.
      - name: key
        in: path
        required: true
        schema:
          type: string
          description: The `key` of a reply from `POST /compile`.
          title: Key
        description: The `key` of a reply from `POST /compile`.
      responses:
        '204':
          description: Successful Response
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '404':
          description: The artifact, entry, pin or job does not exist.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '422':
          description: The module, target or options are invalid or unsupported, or
            the job ran past a limit or killed its workers.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
  /pins/{label}:
    delete:
      summary: Unpin Label
      description: Remove all the pins with a label.
      operationId: unpin_label
      parameters:
      - name: label
        in: path
        required: true
        schema:
          type: string
          pattern: ^[A-Za-z0-9][A-Za-z0-9._+-]{0,127}$
          description: A name for a group of pins, such as the name of a release.
          title: Label
        description: A name for a group of pins, such as the name of a release.
      responses:
        '204':
          description: Successful Response
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '404':
          description: The artifact, entry, pin or job does not exist.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '422':
          description: The module, target or options are invalid or unsupported, or
            the job ran past a limit or killed its workers.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
  /missing:
    post:
      summary: Find Missing
      description: Report which modules are not known to be cached, given the SHA-256
        of each module's bytes.
      operationId: missing
      requestBody:
        content:
          application/json:
            schema:
              properties:
                target:
                  type: string
                  enum:
                  - host
                  - x86-64-v2
                  - x86-64-v3
                  - x86-64-v4
                  - x86-64-vnni
                  - x86-64-zen4
                  - aarch64
                  - sm_80
                  - sm_90
                  default: host
                options:
                  properties:
                    allow_excess_precision:
                      type: boolean
                      default: false
                    allow_contraction:
                      type: boolean
                      default: true
                  additionalProperties: false
                  type: object
                digests:
                  items:
                    type: string
                    pattern: ^[0-9a-f]{64}$
                  type: array
                  maxItems: 10000
                  title: Digests
                  description: The SHA-256 of each module's bytes, as they would be
                    sent.
              additionalProperties: false
              type: object
              required:
              - digests
              title: Digests
              description: A request to learn which modules are not cached for this
                target and these options.
        required: true
      responses:
        '200':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Missing'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '400':
          description: The body cannot be read as a module.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '408':
          description: The body took too long to arrive.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '413':
          description: The body or the module is past a size limit.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '415':
          description: The Content-Encoding is not gzip or zstd.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '422':
          description: The module, target or options are invalid or unsupported, or
            the job ran past a limit or killed its workers.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '429':
          description: The queue is full, or the node has no memory to spare for the
            body.
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
  /warm:
    post:
      summary: Warm
      description: Start a job for each module. These jobs run after all interactive
        ones.
      operationId: warm
      requestBody:
        content:
          application/json:
            schema:
              properties:
                target:
                  type: string
                  enum:
                  - host
                  - x86-64-v2
                  - x86-64-v3
                  - x86-64-v4
                  - x86-64-vnni
                  - x86-64-zen4
                  - aarch64
                  - sm_80
                  - sm_90
                  default: host
                options:
                  properties:
                    allow_excess_precision:
                      type: boolean
                      default: false
                    allow_contraction:
                      type: boolean
                      default: true
                  additionalProperties: false
                  type: object
                modules:
                  items:
                    type: string
                    format: base64
                  type: array
                  maxItems: 100
                  title: Modules
                  description: Bodies as for `POST /compile`, each in base64.
                pin:
                  anyOf:
                  - type: string
                    pattern: ^[A-Za-z0-9][A-Za-z0-9._+-]{0,127}$
                  - type: 'null'
                  title: Pin
                  description: A label to pin the modules under. It needs the admin
                    scope.
              additionalProperties: false
              type: object
              required:
              - modules
              title: Warming
              description: A request to compile modules at low priority.
        required: true
      responses:
        '202':
          description: Successful Response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Jobs'
        '401':
          description: The service requires a token, and the request carries no valid
            one.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '403':
          description: The token's scope is too narrow, or the request comes from
            another origin's web page or has a refused Host.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        default:
          description: A bug in hlokiln, with status 500.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '400':
          description: The body cannot be read as a module.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '408':
          description: The body took too long to arrive.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '413':
          description: The body or the module is past a size limit.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '415':
          description: The Content-Encoding is not gzip or zstd.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '422':
          description: The module, target or options are invalid or unsupported, or
            the job ran past a limit or killed its workers.
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '429':
          description: The queue is full, or the node has no memory to spare for the
            body.
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
        '503':
          description: The cache or the workers are unavailable.
          headers:
            Retry-After:
              description: Seconds to wait.
              schema:
                type: string
          content:
            application/problem+json:
              schema:
                $ref: '#/components/schemas/Problem'
components:
  schemas:
    Array:
      properties:
        dtype:
          type: string
          title: Dtype
          description: HLO's name for the element type.
        shape:
          items:
            type: integer
          type: array
          title: Shape
      type: object
      required:
      - dtype
      - shape
      title: Array
      description: The type of one parameter or result.
    Compiled:
      properties:
        key:
          type: string
          title: Key
        cache:
          type: string
          enum:
          - miss
          - hit
          - joined
          title: Cache
        target:
          type: string
          title: Target
          description: The resolved target.
        artifact_url:
          type: string
          title: Artifact Url
          description: Relative to the service's URL.
        signature:
          $ref: '#/components/schemas/Signature'
        size:
          type: integer
          title: Size
          description: The artifact's size in bytes.
        why:
          anyOf:
          - items:
              type: string
            type: array
          - type: 'null'
          title: Why
          description: What had changed since the previous module of the same name,
            and so caused the compile.
      type: object
      required:
      - key
      - cache
      - target
      - artifact_url
      - signature
      - size
      title: Compiled
      description: 'The reply to a request to compile: a description of the artifact.'
      examples:
      - artifact_url: /artifacts/5d41f0c25d41f0c25d41f0c25d41f0c25d41f0c25d41f0c25d41f0c25d41f0c2
        cache: miss
        key: 5d41f0c25d41f0c25d41f0c25d41f0c25d41f0c25d41f0c25d41f0c25d41f0c2
        signature:
          parameters:
          - dtype: f32
            shape:
            - 4
          results:
          - dtype: f32
            shape:
            - 4
        size: 8192
        target: x86-64-v3
    Entries:
      properties:
        entries:
          items:
            $ref: '#/components/schemas/Listing'
          type: array
          title: Entries
        next:
          anyOf:
          - type: integer
          - type: 'null'
          title: Next
          description: The cursor of the next page. The last page has none.
      type: object
      required:
      - entries
      title: Entries
      description: One page of a list of entries.
    Health:
      properties:
        status:
          type: string
          const: ok
          title: Status
          default: ok
      type: object
      title: Health
      description: The reply of a health check that has passed.
    Job:
      properties:
        id:
          type: string
          title: Id
        url:
          type: string
          title: Url
          description: Where to poll, relative to the service's URL.
        state:
          type: string
          enum:
          - queued
          - running
          - done
          - failed
          title: State
        result:
          anyOf:
          - $ref: '#/components/schemas/Compiled'
          - type: 'null'
          description: Present once the job is done.
        error:
          anyOf:
          - $ref: '#/components/schemas/Problem'
          - type: 'null'
          description: Present once the job has failed.
      type: object
      required:
      - id
      - url
      - state
      title: Job
      description: The state of the job that answers an asynchronous request.
    Jobs:
      properties:
        jobs:
          items:
            $ref: '#/components/schemas/Job'
          type: array
          title: Jobs
          description: One job for each module, in the order of the modules.
      type: object
      required:
      - jobs
      title: Jobs
      description: The jobs that a request to warm has started.
    Listing:
      properties:
        key:
          type: string
          title: Key
        name:
          type: string
          title: Name
        target:
          type: string
          title: Target
        options:
          additionalProperties:
            type: boolean
          type: object
          title: Options
        compiler:
          type: string
          title: Compiler
        size:
          type: integer
          title: Size
          description: The artifact's size in bytes.
        stored_bytes:
          type: integer
          title: Stored Bytes
          description: The bytes that the entry counts for in the budget.
        timings:
          additionalProperties:
            type: number
          type: object
          title: Timings
          description: The seconds that each stage of the compile took.
        created:
          type: number
          title: Created
          description: When the entry was compiled, in Unix seconds.
        used:
          type: number
          title: Used
          description: When the entry was last requested, in Unix seconds.
        why:
          items:
            type: string
          type: array
          title: Why
          description: What had changed since the previous module of the same name,
            and so caused the compile.
        hits:
          type: integer
          title: Hits
        pinned:
          type: boolean
          title: Pinned
        twins:
          items:
            type: string
          type: array
          title: Twins
          description: 'The other names that the same module has been sent under:
            the latest 16.'
      type: object
      required:
      - key
      - name
      - target
      - options
      - compiler
      - size
      - stored_bytes
      - timings
      - created
      - used
      - why
      - hits
      - pinned
      - twins
      title: Listing
      description: 'One entry in a list of entries: its record, and the figures on
        its use.'
    Missing:
      properties:
        missing:
          items:
            type: string
          type: array
          title: Missing
          description: The digests for which the cache has no entry.
      type: object
      required:
      - missing
      title: Missing
      description: The modules that are not known to be cached.
    Pin:
      properties:
        version:
          type: integer
          const: 1
          title: Version
          default: 1
        label:
          type: string
          title: Label
        name:
          type: string
          title: Name
        target:
          type: string
          title: Target
        options:
          additionalProperties:
            type: boolean
          type: object
          title: Options
        keys:
          additionalProperties:
            type: string
          type: object
          title: Keys
          description: The keys that the pin holds, by the fingerprint of their compiler.
        created:
          type: number
          title: Created
          description: When the module was pinned, in Unix seconds.
      type: object
      required:
      - label
      - name
      - target
      - options
      - keys
      - created
      title: Pin
      description: A module that is kept compiled, under a label.
    Pins:
      properties:
        pins:
          items:
            $ref: '#/components/schemas/Pin'
          type: array
          title: Pins
      type: object
      required:
      - pins
      title: Pins
      description: All the pins.
    Problem:
      properties:
        type:
          type: string
          title: Type
          examples:
          - urn:hlokiln:malformed-module
        title:
          type: string
          title: Title
          examples:
          - Bad Request
        status:
          type: integer
          title: Status
          examples:
          - 400
        detail:
          type: string
          title: Detail
          description: The cause. For a bad module, it names the instruction or the
            line and column.
      type: object
      required:
      - type
      - title
      - status
      - detail
      title: Problem
      description: An RFC 9457 problem document.
    Record:
      properties:
        version:
          type: integer
          const: 1
          title: Version
          default: 1
        name:
          type: string
          title: Name
        target:
          type: string
          title: Target
        options:
          additionalProperties:
            type: boolean
          type: object
          title: Options
        compiler:
          type: string
          title: Compiler
        size:
          type: integer
          title: Size
        created:
          type: number
          title: Created
        timings:
          additionalProperties:
            type: number
          type: object
          title: Timings
        why:
          items:
            type: string
          type: array
          title: Why
          default: []
      type: object
      required:
      - name
      - target
      - options
      - compiler
      - size
      - created
      - timings
      title: Record
      description: The facts about an artifact that do not follow from its key. Readers
        skip fields that they do not know.
    Signature:
      properties:
        parameters:
          items:
            $ref: '#/components/schemas/Array'
          type: array
          title: Parameters
        results:
          items:
            $ref: '#/components/schemas/Array'
          type: array
          title: Results
      type: object
      required:
      - parameters
      - results
      title: Signature
      description: A module's parameters and results. Tuples are flattened depth-first,
        and tokens are left out.
    Stats:
      properties:
        compiles:
          type: integer
          title: Compiles
          description: Compilations run.
        hits:
          type: integer
          title: Hits
        misses:
          type: integer
          title: Misses
        joins:
          type: integer
          title: Joins
        failures:
          type: integer
          title: Failures
        evictions:
          type: integer
          title: Evictions
        saved_seconds:
          type: number
          title: Saved Seconds
          description: The compile time that hits and joins would otherwise have taken.
        artifacts:
          type: integer
          title: Artifacts
          description: The number of entries that are in the cache.
        bytes:
          type: integer
          title: Bytes
          description: The size of those entries, as the budget counts it.
        budget_bytes:
          type: integer
          title: Budget Bytes
        workers:
          type: integer
          title: Workers
          description: The number of live compile workers that have this node's compiler
            version.
        running:
          type: integer
          title: Running
        queued:
          type: integer
          title: Queued
      type: object
      required:
      - compiles
      - hits
      - misses
      - joins
      - failures
      - evictions
      - saved_seconds
      - artifacts
      - bytes
      - budget_bytes
      - workers
      - running
      - queued
      title: Stats
      description: Totals for all the nodes that share the cache, counted since the
        cache was created.
    Targets:
      properties:
        targets:
          items:
            type: string
          type: array
          title: Targets
          examples:
          - - x86-64-v2
            - x86-64-v3
            - x86-64-v4
            - aarch64
        host:
          type: string
          title: Host
          description: What this node resolves `host` to.
          examples:
          - x86-64-v3
      type: object
      required:
      - targets
      - host
      title: Targets
      description: The targets that a node compiles for.
  securitySchemes:
    token:
      type: http
      scheme: bearer
security:
- {}
- token: []
