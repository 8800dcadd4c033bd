package s3

import (
	"bytes"
	"encoding/xml"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// fakeServer speaks as much of S3's protocol as a Store uses, for one bucket. The tests under the
// cluster tag hold the Store against a real server.
type fakeServer struct {
	// before, if set, sees each request first.
	before func(*http.Request)

	mutex   sync.Mutex
	objects map[string]fakeObject
	uploads map[string]map[int][]byte // the parts, by upload id
}

type fakeObject struct {
	data       []byte
	etag       string
	generation int
}

func newFakeServer() *fakeServer {
	return &fakeServer{objects: map[string]fakeObject{}, uploads: map[string]map[int][]byte{}}
}

func (f *fakeServer) put(key string, data []byte) {
	f.objects[key] = fakeObject{data, etagOf(data), f.objects[key].generation + 1}
}

func etagOf(data []byte) string { return fmt.Sprintf(`"%x"`, crc32.ChecksumIEEE(data)) }

func (f *fakeServer) ServeHTTP(response http.ResponseWriter, request *http.Request) {
	if f.before != nil {
		f.before(request)
	}
	body := make([]byte, request.ContentLength)
	if _, err := io.ReadFull(request.Body, body); err != nil {
		return
	}
	_, key, _ := strings.Cut(request.URL.Path[1:], "/")
	query, wanted := request.URL.Query(), request.Header.Get("If-Match")
	f.mutex.Lock()
	object, exists := f.objects[key]
	reply, status := "", http.StatusOK
	switch isRead := request.Method == http.MethodGet || request.Method == http.MethodHead; {
	case key == "":
		reply = f.list(query)
	case wanted != "" && wanted != object.etag, request.Header.Get("If-None-Match") != "" && exists:
		reply, status = "<Error><Code>PreconditionFailed</Code></Error>", http.StatusPreconditionFailed
	case isRead && !exists:
		reply, status = "<Error><Code>NoSuchKey</Code></Error>", http.StatusNotFound
	case isRead:
		f.mutex.Unlock()
		response.Header().Set("ETag", object.etag)
		http.ServeContent(response, request, "", time.Time{}, bytes.NewReader(object.data))
		return
	default:
		reply = f.change(request, key, body)
	}
	f.mutex.Unlock()
	response.WriteHeader(status)
	_, _ = io.WriteString(response, reply)
}

func (f *fakeServer) change(request *http.Request, key string, body []byte) (reply string) {
	query := request.URL.Query()
	id := query.Get("uploadId")
	if source := request.Header.Get("X-Amz-Copy-Source"); source != "" {
		source, _ = url.PathUnescape(source)
		_, source, _ = strings.Cut(source, "/")
		body = f.objects[source].data
		var first, last int
		if _, err := fmt.Sscanf(request.Header.Get("X-Amz-Copy-Source-Range"), "bytes=%d-%d", &first, &last); err == nil {
			body = body[first : last+1]
		}
	}
	switch {
	case query.Has("uploads"):
		f.uploads[key] = map[int][]byte{}
		return "<Result><UploadId>" + escape(key) + "</UploadId></Result>"
	case query.Has("partNumber"):
		number, _ := strconv.Atoi(query.Get("partNumber"))
		f.uploads[id][number] = body
	case request.Method == http.MethodPost:
		parts := make([][]byte, len(f.uploads[id]))
		for number, part := range f.uploads[id] {
			parts[number-1] = part
		}
		f.put(key, slices.Concat(parts...))
		delete(f.uploads, id)
	case id != "":
		delete(f.uploads, id)
	case request.Method == http.MethodDelete:
		delete(f.objects, key)
	default:
		f.put(key, body)
	}
	return "<Result><ETag>unused</ETag></Result>"
}

func (f *fakeServer) list(query url.Values) string {
	var items []string
	for _, key := range slices.Sorted(maps.Keys(f.objects)) {
		below, isInside := strings.CutPrefix(key, query.Get("prefix"))
		folder, _, isDeeper := strings.Cut(below, "/")
		switch object := f.objects[key]; {
		case !isInside:
		case isDeeper && query.Has("delimiter"):
			items = append(items, "<CommonPrefixes><Prefix>"+escape(query.Get("prefix")+folder)+"/</Prefix></CommonPrefixes>")
		default:
			items = append(items, fmt.Sprintf("<Contents><Key>%s</Key><Size>%d</Size><ETag>%s</ETag></Contents>", escape(key),
				len(object.data), object.etag))
		}
	}
	return "<Result>" + strings.Join(slices.Compact(items), "") + "</Result>"
}

func escape(text string) string {
	var escaped strings.Builder
	_ = xml.EscapeText(&escaped, []byte(text)) // a builder never fails
	return escaped.String()
}
