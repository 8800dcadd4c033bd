package corpus

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/apache/arrow/go/v17/arrow"
	"github.com/apache/arrow/go/v17/arrow/array"
	"github.com/apache/arrow/go/v17/arrow/ipc"
	"github.com/apache/arrow/go/v17/arrow/memory"
	"github.com/apache/arrow/go/v17/parquet/pqarrow"

	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
)

// spelling gives each ASCII character its code as its id, and adds ^ as BOS.
func spelling(t testing.TB) *tokenizer.Tokenizer {
	vocabulary := map[string]rune{}
	for character := range rune(128) {
		vocabulary[string(character)] = character
	}
	return must(tokenizer.Open(t.Context(), saveTokenizer(t, `{"model":{"merges":[],"vocab":`+string(must(json.Marshal(vocabulary)))+`},"post_processor":
		{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}},{"Sequence":{}}],"special_tokens":{"s":{"ids":[94]}}}}`)))
}

// table has those of a few known columns that the rows name.
func table(rows string) arrow.Record {
	text := arrow.BinaryTypes.String
	message := arrow.StructOf(arrow.Field{Name: "role", Type: text}, arrow.Field{Name: "content", Type: text})
	var fields []arrow.Field
	for _, field := range []arrow.Field{
		{Name: "id", Type: arrow.PrimitiveTypes.Int64}, {Name: "title", Type: text}, {Name: "poem", Type: text},
		{Name: "text", Type: text},
		{Name: "input_ids", Type: arrow.ListOf(arrow.PrimitiveTypes.Int32)}, {Name: "messages", Type: arrow.ListOf(message)},
	} {
		if field.Nullable = true; strings.Contains(rows, `"`+field.Name+`"`) {
			fields = append(fields, field)
		}
	}
	record, _, err := array.RecordFromJSON(memory.DefaultAllocator, arrow.NewSchema(fields, nil), strings.NewReader(rows))
	return must(record, err)
}

func write(writer interface {
	Write(arrow.Record) error
	Close() error
}, record arrow.Record,
) {
	must(0, writer.Write(record))
	must(0, writer.Close())
}

func parquetFile(record arrow.Record) string {
	var content bytes.Buffer
	write(must(pqarrow.NewFileWriter(record.Schema(), &content, nil, pqarrow.DefaultWriterProps())), record)
	return content.String()
}

func arrowStream(record arrow.Record) string {
	var content bytes.Buffer
	write(ipc.NewWriter(&content, ipc.WithSchema(record.Schema())), record)
	return content.String()
}

func arrowFile(t testing.TB, record arrow.Record) string {
	file := must(os.Create(save(t, "")))
	defer file.Close()
	write(must(ipc.NewFileWriter(file, ipc.WithSchema(record.Schema()))), record)
	return string(must(os.ReadFile(file.Name())))
}

func tableFiles(t testing.TB, rows string) []string {
	record := table(rows)
	return []string{parquetFile(record), arrowStream(record), arrowFile(t, record), gzipped(parquetFile(record))}
}

const chatRows = `[{"id":1,"messages":[{"role":"user","content":"b"},{"role":"assistant","content":"c"}]},{"id":2,"messages":null}]`

func TestTables(t *testing.T) {
	for rows, want := range map[string]string{
		`[{"id":1,"title":"x","text":"ab"},{"text":null},{"text":"c"}]`: "^ab\n\nc",
		`[{"id":1,"poem":"ab"}]`:                     "^ab",
		`[{"input_ids":[97,98]},{"input_ids":[99]}]`: "abc",
		chatRows: "^ubac",
	} {
		for kind, content := range tableFiles(t, rows) {
			windows, _, err := calibrate(t, map[string]string{"data": content, "chat_template.jinja": brief}, "data", 1, 99)
			if got := spell(windows); got != want {
				t.Errorf("%s, kind %d: got %q, %v", rows, kind, got, err)
			}
		}
	}
}

func TestRefusesTables(t *testing.T) {
	whole := parquetFile(table(`[{"id":1,"title":"a","poem":"b"}]`))
	for cause, content := range map[string]string{
		`columns ["id" "title" "poem"]`: whole, "cannot read the table": whole[:len(whole)-9], "neither a Parquet nor": "text",
	} {
		if _, _, err := calibrate(t, map[string]string{"a.parquet": content}, "a.parquet", 1, 4); !job.IsRefusal(err) ||
			!strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}

func TestDamagedTables(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, whole := range tableFiles(t, chatRows) {
		for range 12 {
			damaged := []byte(whole)
			damaged[random.IntN(len(damaged))] ^= byte(1 + random.IntN(255))
			checkOutcome(t, "a.parquet", string(damaged))
		}
	}
}

func FuzzTable(f *testing.F) {
	for _, content := range tableFiles(f, `[{"id":1,"input_ids":[1,2],"messages":[{"role":"a","content":"b"}]}]`) {
		f.Add(content)
	}
	f.Fuzz(func(t *testing.T, content string) { checkOutcome(t, "a.parquet", content) })
}
